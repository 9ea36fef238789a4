"""Units of work: stored as they finish, and run here, on several devices or through Slurm."""
