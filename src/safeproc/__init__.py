"""The process layer under a PyTorch inference engine or RL trainer."""
