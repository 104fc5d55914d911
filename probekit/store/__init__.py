"""What every product's folder is built from. Only this package writes, renames and deletes."""
