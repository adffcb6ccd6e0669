"""What paxclip assumes of Pax and Praxis, and what must travel outside of arguments."""
