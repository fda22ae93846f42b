"""Models as they ship: exported files and plain functions, which keep their weights and only run forward."""
