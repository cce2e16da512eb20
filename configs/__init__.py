"""The Hydra configs, installed as `mf_torch.configs`."""
