"""Files for other programs, streamed from a checkpoint or from a live job."""
