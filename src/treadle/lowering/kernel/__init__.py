"""The steps that lower one kernel. `lowering.pipeline` has their order."""
