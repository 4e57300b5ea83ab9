"""Running an implementation on a case: in a child process, on guarded memory."""
