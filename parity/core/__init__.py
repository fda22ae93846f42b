"""What every stage of a check shares: settings, tensor names, traces and results."""
