import os

# No test may reach the real Hub. Those that need one start a stand-in, and point a child process at it.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["WANDB_ERROR_REPORTING"] = "false"
