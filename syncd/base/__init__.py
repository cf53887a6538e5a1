"""What any daemon needs: Linux calls, SQLite, threads, deadlines, logging and plugins."""
