"""The proofs and conditions that several primitives share."""
