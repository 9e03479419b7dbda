"""Plans applied to Ray clusters, as Ray jobs that outlive the service."""
