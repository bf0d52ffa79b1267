"""What outlives the process: tables in a database, and files named by their content."""
