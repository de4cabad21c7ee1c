"""One file a marker: its public class, and the column that checks, joins and takes such a field."""
