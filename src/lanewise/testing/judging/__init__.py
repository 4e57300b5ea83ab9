"""From what an implementation did on its cases to its faults and their causes."""
