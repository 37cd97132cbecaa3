"""The save: capture, stage, write each rank's file, and commit."""
