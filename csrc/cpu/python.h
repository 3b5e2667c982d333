// The way in from Python: a built-in function, which starts in a fraction of the time that ctypes takes.
// It uses only Python's stable ABI, declared here because Python.h is slow to read and often not installed.
#pragma once

extern "C" {
void* PyLong_AsVoidPtr(void*);
long long PyLong_AsLongLong(void*);
void* PyLong_FromLong(long);
void* PyErr_Occurred();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);

// Calls the kernel whose address is `self` on an array of the integer `arguments`, and returns its status.
__attribute__((visibility("default"))) void* restride_call(void* self, void* const* arguments, long count) {
  long long* words = (long long*)__builtin_alloca(count * sizeof(long long));
  for (long i = 0; i < count; i++)
    if ((words[i] = PyLong_AsLongLong(arguments[i])) == -1 && PyErr_Occurred()) return nullptr;
  auto kernel = (int (*)(const long long*, void*))PyLong_AsVoidPtr(self);
  void* thread = PyEval_SaveThread();
  int status = kernel(words, nullptr);
  PyEval_RestoreThread(thread);
  return PyLong_FromLong(status);
}
}
