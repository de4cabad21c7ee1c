# batchpact's own hooks, run from the working tree. `make test` creates the .venv that they use.
# The excluded files hold faults on purpose.
exclude: ^(benchmarks/|examples/faulty_producers/|examples/merge_rollouts\.py|tests/)
repos:
  - repo: local
    hooks:
      - id: batchpact-fix
        name: batchpact fix
        entry: .venv/bin/batchpact fix
        language: system
        types: [python]
        require_serial: true
      - id: batchpact-check
        name: batchpact check
        entry: .venv/bin/batchpact check
        language: system
        types: [python]
        require_serial: true
      - id: batchpact-mypy
        name: batchpact mypy
        entry: .venv/bin/batchpact-mypy
        language: system
        types: [python]
        require_serial: true
