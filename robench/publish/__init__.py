"""What is made of tables and plots together: the HTML page, and leaderboards."""
