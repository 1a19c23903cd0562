"""What every op is built from: argument checks, dispatch, and the walk over a batch."""
