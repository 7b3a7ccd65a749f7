from ffcli.run.pytorch.verification import launch

# Each process of each launch would import these for itself, which takes longer than most tests. The server that the
# processes are forked from passes over any that is not installed.
launch.PRELOADED += ["pytest", "hypothesis", "ffcli.run.pytorch.apply", "transformers.models.llama.modeling_llama"]
