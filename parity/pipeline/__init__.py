"""The one path from targets to a result: run, judge, diagnose."""
