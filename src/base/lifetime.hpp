#pragma once

// How objects end when their thread or their process does.
namespace kiln {

// On Windows, the static objects of a host's DLLs are destroyed after the system has killed all other threads, in
// whatever state they were, and perhaps after Kiln's own static objects. Always false elsewhere.
bool is_process_ending();

// For what a host releases. In a process that is ending, waiting for a thread or for its lock would be for ever.
template <typename T>
void destroy(T* object) {
  if (!is_process_ending()) delete object;
}

#ifdef __MINGW32__
void at_thread_exit(void (*function)(void*), void* argument);
#endif

// The calling thread's object of a type. Use it for any type with a destructor, which MinGW would call on a
// thread_local only after freeing its storage.
template <typename T>
T& per_thread() {
#ifdef __MINGW32__
  thread_local T* object = nullptr;
  if (object == nullptr) at_thread_exit([](void* ended) { delete static_cast<T*>(ended); }, object = new T());
  return *object;
#else
  thread_local T object{};
  return object;
#endif
}

}  // namespace kiln
