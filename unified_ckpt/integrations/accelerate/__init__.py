"""`Accelerator.save_state` and `load_state` in the unified format."""
