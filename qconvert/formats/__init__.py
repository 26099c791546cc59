"""Number formats: how weights are stored, and how the serving kernels round their inputs."""
