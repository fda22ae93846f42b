"""The encoder layer and the stack of them, written once for every framework."""
