# Each hook is a `make` target, so it runs the pinned tools and needs no download.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff
        entry: make --no-print-directory lint
        language: system
        types_or: [python, markdown, toml]
        pass_filenames: false
      - id: imports
        name: import contracts
        entry: make --no-print-directory imports
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: types
        name: mypy
        entry: make --no-print-directory types
        language: system
        types: [python]
        exclude: ^tests/
        pass_filenames: false
