# The service's configuration in compose.yaml. Its paths are as Ray's nodes see them.
ray_clusters:
  compose:
    address: http://head:8265
    runs_folder: /runs
    token_variable: RAY_AUTH_TOKEN
