"""A batch script, which is a heterogeneous job where the plan has several kinds of node."""

from collections import Counter
from collections.abc import Iterator
from string import Template

from hetrl.catalog.gpu_names import parse_spelling
from hetrl.nodes.matching import LABEL, label_for
from hetrl.schedulers.job import WAIT_SECONDS, NodeKind, is_listed_by, job_name, node_kinds, plan_line
from hetrl.spec.plan import Plan


class _Script(Template):
    delimiter = "@"


_SCRIPT = _Script(r"""#!/bin/bash
@components

# Submit this with sbatch, from the folder that relative paths start in. The active environment must have
# @needs. Add your partition, account and time limit to each component above.
# The same job again resumes the run.
set -euo pipefail
python=${PYTHON:-python3}
run=${RUN_DIR:-$PWD/runs/@name}

plan=$(mktemp -d)/plan.json  # alone there, since relative paths are first looked for beside it
trap 'rm -r "${plan%/*}"' EXIT
cat > "$plan" <<'END_OF_PLAN'
@plan
END_OF_PLAN

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # or it would hold the nodes after the run
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

address_of() {
    getent ahostsv4 "$(scontrol show node "$1" | grep -oP 'NodeAddr=\K\S+')" | awk 'NR == 1 { print $1 }'
}
first=$SLURMD_NODENAME
head=$(address_of "$first"):${RAY_PORT:-6379}
[[ $head != 127.* ]] || export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # so that Ray keeps to loopback

# Takes a component's option for srun, its nodes, their GPUs, and the label of each unless that is its name.
# Slurm ends Ray with the job.
start_ray() {
    local component=$1 nodes=$2 gpus=$3 role
    shift 3
    for node in $(scontrol show hostnames "$nodes"); do
        role=(--address="$head")
        [[ $node != "$first" ]] || role=(--head --port="${head##*:}" --include-dashboard=false)
        srun $component --nodes=1 --ntasks=1 --nodelist="$node" --cpu-bind=none --export=ALL \
            "$python" -m ray.scripts.scripts start --block "${role[@@]}" \
            --node-ip-address="$(address_of "$node")" --num-gpus="$gpus" --labels="@label=${1:-$node}" &
        shift || true
        until (exec 3<> "/dev/tcp/${head%:*}/${head##*:}") 2> /dev/null; do
            kill -0 $!
            sleep 1
        done
    done
}
@starts

"$python" -m hetrl apply "$plan" --ray "$head" --wait @wait -o "$run" "$@@"
""")


def slurm_script(plan: Plan, stem: str, on_verl: bool) -> str:
    """Its arguments go to `hetrl apply`."""
    kinds = node_kinds(plan)
    components = ("\n".join(_component(plan, kind)) for kind in kinds)
    return _SCRIPT.substitute(
        components=f"#SBATCH --job-name={job_name(stem)}\n" + "\n#SBATCH hetjob\n".join(components),
        needs="verl, with HetRL and its requirements" if on_verl else "hetrl[run,vllm]",
        name=job_name(stem),
        plan=plan_line(plan),
        label=LABEL,
        starts="\n".join(
            _start(plan, kind, place if kinds[1:] else None) for place, kind in enumerate(kinds)
        ),
        wait=WAIT_SECONDS,
    ).removesuffix("\n")


def _component(plan: Plan, kind: NodeKind) -> Iterator[str]:
    """With --no-kill the job outlives a node, and `apply` plans again."""
    is_known = is_listed_by("Slurm", plan, kind)
    guess = "" if is_known else ". Check --gres against your Slurm's names."
    yield f"# Nodes of {kind.description}{guess}"
    yield f"#SBATCH --nodes={len(kind.names)} --ntasks-per-node=1 --exclusive --mem=0 --no-kill"
    if is_known:
        yield f"#SBATCH --nodelist={','.join(kind.names)}"
    types = Counter(
        "" if is_known else f"{label_for(parse_spelling(gpu.name).part)}:" for gpu in kind.gpus if not gpu.cpu
    )
    if types:
        yield f"#SBATCH --gres={','.join(f'gpu:{name}{count}' for name, count in types.items())}"


def _start(plan: Plan, kind: NodeKind, component: int | None) -> str:
    option, suffix = (
        ("''", "") if component is None else (f"--het-group={component}", f"_HET_GROUP_{component}")
    )
    labels = [] if is_listed_by("Slurm", plan, kind) and kind.labels == kind.names else kind.labels
    return " ".join([f'start_ray {option} "$SLURM_JOB_NODELIST{suffix}" {len(kind.gpus)}', *labels])
