"""The files of a unified checkpoint, as docs/format.md defines them."""
