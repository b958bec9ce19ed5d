"""What every layer needs: argument checks, tables, terms, threads and files."""
