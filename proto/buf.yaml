version: v2
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  # These files are internal. The stored-format fixtures and the upgrade test check their encoding.
  ignore:
    - kvkeep/v1/local.proto
    - kvkeep/v1/stored.proto
