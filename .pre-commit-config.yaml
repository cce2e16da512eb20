repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the direction of imports
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
