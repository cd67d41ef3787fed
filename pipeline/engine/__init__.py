"""The engine runs tasks on threads or on a cluster, within the memory ceiling, and retries what fails."""
