"""The engines that run a plan: what each can run, what that costs, and how it is exported."""
