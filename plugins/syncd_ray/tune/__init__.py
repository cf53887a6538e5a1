"""A sweep of Ray Tune: its trials' files, its daemon, and resuming it."""
