# Serial, because each hook reads its files together or shares a cache between them.
- id: batchpact-check
  name: batchpact check
  description: Find hazardous batch producers.
  entry: batchpact check
  language: python
  types: [python]
  require_serial: true

- id: batchpact-fix
  name: batchpact fix
  description: Rewrite the hazardous batch producers that have a safe fix.
  entry: batchpact fix
  language: python
  types: [python]
  require_serial: true

- id: batchpact-mypy
  name: batchpact mypy
  description: Refuse writes to _ragged_idx, whatever the project's own mypy settings.
  entry: batchpact-mypy
  language: python
  types: [python]
  require_serial: true
  additional_dependencies: ["mypy>=1.17"]
