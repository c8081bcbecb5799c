"""The loader in C++. `bundle/cpp` puts these files in front of each header that it writes."""
