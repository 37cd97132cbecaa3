"""The load: check that a checkpoint fits, and reshard it into the live job."""
