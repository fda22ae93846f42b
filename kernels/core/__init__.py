"""What the ops and both back ends share: buffers, packed sequences and the definition of dropout."""
