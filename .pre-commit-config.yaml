# The tools come from uv.lock, so that a commit gets the verdict that CI will give.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, the import rules and mypy
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
