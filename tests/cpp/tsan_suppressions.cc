// Debian's Abseil counts a Status's references where ThreadSanitizer cannot see, so freeing one
// that two threads have shared looks like a race.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:Status::Unref\n";
}
