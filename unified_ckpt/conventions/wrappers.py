"""What wrappers of a model put into its parameters' names."""

# torch.compile, activation checkpointing and FSDP1 each keep the wrapped module under one of these attributes.
COMPILED = "_orig_mod"
_WRAPPED_MODULES = (COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_name(name: str) -> str:
    """The name that a module or tensor has in the model without those wrappers."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_MODULES)
