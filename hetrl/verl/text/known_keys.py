"""The keys of verl 0.9.1's generated configs for FSDP and Megatron, and of its experimental trainers."""

import re
from functools import cache

# Sections, a colon, and the keys that each of them has. * is any key.
_KEYS = """\
actor_rollout_ref.actor: calculate_entropy calculate_sum_pi_squared checkpoint.* clip_ratio clip_ratio_c
    clip_ratio_high clip_ratio_low data_loader_seed entropy_checkpointing entropy_coeff
    entropy_from_logits_chunk_size entropy_from_logits_with_chunking freeze_vision_tower grad_clip
    kl_loss_coef kl_loss_type loss_agg_mode loss_scale_factor pad_to_length ppo_epochs
    ppo_max_token_len_per_gpu ppo_micro_batch_size ppo_micro_batch_size_per_gpu ppo_mini_batch_size profiler.*
    qat.* rollout_n shuffle strategy tau_neg tau_pos ulysses_sequence_parallel_size use_dynamic_bsz
    use_fused_kernels use_kl_loss use_prefix_grouper use_remove_padding use_rollout_log_probs
    use_torch_compile
actor_rollout_ref.actor.fsdp_config actor_rollout_ref.ref.fsdp_config critic.fsdp: dtype entropy_checkpointing
    entropy_from_logits_chunk_size entropy_from_logits_with_chunking forward_only forward_prefetch fsdp_size
    full_determinism model_dtype offload_policy optimizer_offload pad_to_length pad_to_length_bucket
    param_offload qat.* reshard_after_forward seed strategy turbo_config.* ulysses_sequence_parallel_size
    use_no_sync_for_gradient_accumulation use_orig_params use_torch_compile
actor_rollout_ref.actor.fsdp_config.wrap_policy actor_rollout_ref.ref.fsdp_config.wrap_policy
    critic.fsdp.wrap_policy: min_num_params
actor_rollout_ref.actor.megatron actor_rollout_ref.ref.megatron critic.megatron: context_parallel_size
    dist_checkpointing_path dist_checkpointing_prefix dist_ckpt_optim_fully_reshardable
    distrib_optim_fully_reshardable_mem_efficient dtype dynamic_context_parallel
    entropy_from_logits_chunk_size entropy_from_logits_with_chunking expert_model_parallel_size
    expert_tensor_parallel_size forward_only max_seqlen_per_dp_cp_rank optimizer_offload override_ddp_config.*
    override_mcore_model_config.* override_transformer_config.* pad_bshd_to_minibatch_max pad_to_length
    pad_to_length_bucket param_offload pipeline_model_parallel_size qat.* seed sequence_parallel
    tensor_model_parallel_size use_dist_checkpointing use_distributed_optimizer use_mbridge use_megatron_fsdp
    use_remove_padding vanilla_mbridge virtual_pipeline_model_parallel_size
actor_rollout_ref.actor.megatron.router_replay actor_rollout_ref.ref.megatron.router_replay
    critic.megatron.router_replay: mode record_file replay_file
actor_rollout_ref.actor.optim critic.optim: betas clip_grad exp_avg_dtype exp_avg_sq_dtype lr lr_decay_steps
    lr_decay_style lr_scheduler_type lr_warmup_init lr_warmup_steps lr_warmup_steps_ratio lr_wsd_decay_steps
    lr_wsd_decay_style main_grads_dtype min_lr min_lr_ratio muon_coefficient_type muon_extra_scale_factor
    muon_fp32_matmul_prec muon_match_adamw_update_rms muon_momentum muon_nesterov muon_num_ns_steps
    muon_scalar_optimizer muon_scale_mode muon_split_qkv muon_tp_mode num_cycles optimizer optimizer_impl
    override_optimizer_config override_optimizer_config.* total_training_steps
    use_checkpoint_opt_param_scheduler use_layer_wise_distributed_optimizer use_precision_aware_optimizer
    warmup_style weight_decay weight_decay_incr_style zero_indexed_step
actor_rollout_ref.actor.policy_loss: clip_cov_lb clip_cov_ratio clip_cov_ub dro_beta kl_cov_ratio loss_mode
    ppo_kl_coef
actor_rollout_ref: hybrid_engine nccl_timeout
actor_rollout_ref.model critic.model: custom_chat_template enable_activation_offload
    enable_gradient_checkpointing exclude_modules external_lib hf_config_path lora.* lora_adapter_path
    lora_alpha lora_rank mtp.* override_config.* path target_modules tokenizer_path trust_remote_code
    use_fused_kernels use_liger use_remove_padding use_shm
actor_rollout_ref.model.fused_kernel_options critic.model.fused_kernel_options: impl_backend
actor_rollout_ref.model.tiled_mlp critic.model.tiled_mlp: enabled num_shards
actor_rollout_ref.ref: entropy_checkpointing entropy_from_logits_chunk_size entropy_from_logits_with_chunking
    log_prob_max_token_len_per_gpu log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu
    log_prob_use_dynamic_bsz pad_to_length profiler.* rollout_n strategy ulysses_sequence_parallel_size
    use_torch_compile
actor_rollout_ref.rollout.agent: agent_loop_config_path default_agent_loop num_workers
actor_rollout_ref.rollout.agent.custom_async_server data.custom_cls reward.custom_reward_function
    reward.reward_manager.module trainer.v1.sampler.custom_sampler: name path
actor_rollout_ref.rollout: calculate_log_probs cudagraph_capture_sizes data_parallel_size disable_log_stats
    disaggregation.* do_sample dtype enable_chunked_prefill enable_prefix_caching
    enable_rollout_routing_replay enforce_eager engine_kwargs.* expert_parallel_size free_cache_engine
    full_determinism gpu_memory_utilization ignore_eos layered_summon load_format
    log_prob_max_token_len_per_gpu log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu
    log_prob_use_dynamic_bsz logprobs_mode max_model_len max_num_batched_tokens max_num_seqs mode
    moe_load_balance_metrics_interval mtp multi_stage_wake_up n n_gpus_per_node name nnodes over_sample_rate
    pipeline_model_parallel_size profiler.* prometheus.* prompt_length qat quantization
    quantization_config_file response_length router_config_path scheduling_policy seed skip_tokenizer_init
    standalone_gpu_memory_utilization temperature tensor_model_parallel_size top_k top_p trace.*
actor_rollout_ref.rollout.checkpoint_engine: backend custom_backend_module engine_kwargs.*
    update_weights_bucket_megabytes
actor_rollout_ref.rollout.multi_turn: enable format function_tool_path max_assistant_turns max_parallel_calls
    max_tool_response_length max_user_turns num_repeat_rollouts tokenization_sanity_check_mode
    tool_config_path tool_response_truncate_side use_inference_chat_template
actor_rollout_ref.rollout.val_kwargs: do_sample n temperature top_k top_p
algorithm: adv_estimator gamma kl_penalty lam norm_adv_by_std_in_grpo use_kl_in_reward use_pf_ppo
algorithm.filter_groups: enable max_inflight_gen_batches max_num_gen_batches metric
algorithm.kl_ctrl: horizon kl_coef target_kl type
algorithm.pf_ppo: reweight_method weight_pow
algorithm.rollout_correction: bypass_mode loss_type rollout_is rollout_is_batch_normalize rollout_is_threshold
    rollout_rs rollout_rs_threshold
async_training: concurrent_samples_per_replica dynamic_schedule_deactivate_ratio
    dynamic_schedule_enable_rebalance dynamic_schedule_policy partial_rollout require_batches
    staleness_threshold trigger_parameter_sync_step use_dynamic_resource_scheduling use_trainer_do_validate
critic: checkpoint.* cliprange_value data_loader_seed enable forward_max_token_len_per_gpu
    forward_micro_batch_size forward_micro_batch_size_per_gpu grad_clip loss_agg_mode loss_scale_factor
    nccl_timeout ppo_epochs ppo_max_token_len_per_gpu ppo_micro_batch_size ppo_micro_batch_size_per_gpu
    ppo_mini_batch_size profiler.* rollout_n shuffle strategy ulysses_sequence_parallel_size use_dynamic_bsz
data: apply_chat_template_kwargs.* audio_key dataloader_num_workers filter_overlong_prompts
    filter_overlong_prompts_workers function_tool_path gen_batch_size image_key image_patch_size
    max_prompt_length max_response_length mm_processor_kwargs.* prompt_key return_full_prompt
    return_multi_modal_inputs return_raw_chat return_raw_input_ids reward_fn_key seed shuffle tokenizer
    tool_config_path train_batch_size train_files train_max_samples truncation trust_remote_code use_shm
    val_batch_size val_files val_max_samples validation_shuffle video_key
distillation global_profiler hydra ray_kwargs skip transfer_queue: *
reward: num_workers
reward.reward_manager: name source
reward.reward_model: enable enable_resource_pool model_path n_gpus_per_node nnodes
reward.reward_model.rollout: cudagraph_capture_sizes data_parallel_size disable_log_stats disaggregation.*
    do_sample dtype enable_chunked_prefill enable_prefix_caching enforce_eager engine_kwargs.*
    expert_parallel_size free_cache_engine full_determinism gpu_memory_utilization ignore_eos layered_summon
    limit_images load_format max_model_len max_num_batched_tokens max_num_seqs mtp multi_stage_wake_up n name
    pipeline_model_parallel_size prompt_length quantization quantization_config_file response_length
    scheduling_policy seed skip_tokenizer_init temperature tensor_model_parallel_size top_k top_p
reward.sandbox_fusion: max_concurrent memory_limit_mb url
rollout: n n_gpus_per_node nnodes total_rollout_steps
trainer: balance_batch checkpoint_callback_class critic_warmup default_hdfs_dir default_local_dir
    del_local_ckpt_after_load device esi_redundant_time experiment_name log_val_generations logger
    max_actor_ckpt_to_keep max_critic_ckpt_to_keep n_gpus_per_node nnodes project_name
    ray_wait_register_center_timeout resume_from_path resume_mode rollout_data_dir save_freq test_freq
    total_epochs total_training_steps use_v1 val_before_train val_only validation_data_dir
trainer.v1.colocate_async: num_warmup_batches
trainer.v1.sampler: max_off_policy_strategy max_off_policy_threshold sampler_kwargs.*
    sync_refill_failed_groups
trainer.v1.separate_async.hybrid_rollout: adaptive_switch_threshold enable_switch switch_cost_window_size
    switch_threshold_ratio switch_threshold_release_steps switch_threshold_step_down switch_threshold_step_up
trainer.v1.separate_async: num_warmup_batches parameter_sync_step
trainer.v1: sync.* trainer_mode
"""


def exists(key: str) -> bool:
    """Whether Hydra takes the key without a +, for some trainer and engine."""
    parts = key.split(".")
    tables = (".".join([*parts[:count], "*"]) for count in range(len(parts) + 1))
    return key in _keys() or not _keys().isdisjoint(tables)


@cache
def _keys() -> frozenset[str]:
    entries = (entry.split(":") for entry in re.split(r"\n(?! )", _KEYS.strip()))
    return frozenset(
        f"{section}.{name}"
        for sections, names in entries
        for section in sections.split()
        for name in names.split()
    )
