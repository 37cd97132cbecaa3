"""Save, load, gather and export, on fragments. Nothing here knows how a job is parallel."""
