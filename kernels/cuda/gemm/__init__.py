"""Matrix products, their epilogues and their gradients."""
