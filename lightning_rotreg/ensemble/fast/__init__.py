"""The tuned passes of TTA. They give the plain passes' answer, or step aside."""
