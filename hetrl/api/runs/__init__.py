"""Plans applied to Ray clusters, as jobs of Ray that outlive the service."""
