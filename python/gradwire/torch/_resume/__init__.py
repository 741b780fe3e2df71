"""What a checkpoint keeps of a script beside the pservers' state, and how the script resumes."""
