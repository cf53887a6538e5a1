"""A supervised child process."""
