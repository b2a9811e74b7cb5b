/* Goes before each C and C++ file that is built for ThreadSanitizer on free-threaded Python.
 *
 * The sanitizer cannot see into a Python that was built without it. So this file sends an
 * extension's calls to Python's locks through functions that announce them, or correct code would
 * be reported. It does the same for memcpy and its kin, which are not checked under the option
 * that keeps Python's own calls of them out of the reports.
 */
#if defined(__SANITIZE_THREAD__) && !defined(__clang__) \
    && !defined(__CUDACC__) && !defined(__ASSEMBLER__)
#pragma GCC system_header
#ifdef __cplusplus
extern "C" {
#endif

/* Other names than the sanitizer's own header has, whose types may differ. */
void orchestrator_acquire(void *) __asm__("__tsan_acquire");
void orchestrator_release(void *) __asm__("__tsan_release");
void orchestrator_read(void *, __SIZE_TYPE__, void *) __asm__("__tsan_read_range_pc");
void orchestrator_write(void *, __SIZE_TYPE__, void *) __asm__("__tsan_write_range_pc");

/* No function here has over three arguments, and each fits a register. */
#define ORCHESTRATOR_PRAGMA(text) _Pragma(#text)
#define ORCHESTRATOR_WRAP(name, before, after)                                      \
    ORCHESTRATOR_PRAGMA(redefine_extname name orchestrator_##name)                  \
    __attribute__((weak, visibility("default")))                                    \
    void *orchestrator_real_##name(void **, void *, __SIZE_TYPE__) __asm__(#name);  \
    __attribute__((weak, used, noipa, visibility("hidden"), no_sanitize_thread))    \
    void *orchestrator_##name(void **first, void *second, __SIZE_TYPE__ size) {     \
        void *result;                                                               \
        before;                                                                     \
        result = orchestrator_real_##name(first, second, size);                     \
        after;                                                                      \
        return result;                                                              \
    }

/* A critical section is a link to the outer one, and then its mutexes. Either may be null. */
#define ORCHESTRATOR_ONE(deed) if (first[1]) orchestrator_##deed(first[1])
#define ORCHESTRATOR_TWO(deed) ORCHESTRATOR_ONE(deed); if (first[2]) orchestrator_##deed(first[2])
#define ORCHESTRATOR_RANGE(deed, at) orchestrator_##deed(at, size, __builtin_return_address(0))

ORCHESTRATOR_WRAP(PyMutex_Lock, , orchestrator_acquire(first))
ORCHESTRATOR_WRAP(PyMutex_Unlock, orchestrator_release(first), )
ORCHESTRATOR_WRAP(PyCriticalSection_Begin, , ORCHESTRATOR_ONE(acquire))
ORCHESTRATOR_WRAP(PyCriticalSection_BeginMutex, , ORCHESTRATOR_ONE(acquire))
ORCHESTRATOR_WRAP(PyCriticalSection_End, ORCHESTRATOR_ONE(release), )
ORCHESTRATOR_WRAP(PyCriticalSection2_Begin, , ORCHESTRATOR_TWO(acquire))
ORCHESTRATOR_WRAP(PyCriticalSection2_BeginMutex, , ORCHESTRATOR_TWO(acquire))
ORCHESTRATOR_WRAP(PyCriticalSection2_End, ORCHESTRATOR_TWO(release), )
ORCHESTRATOR_WRAP(memcpy, ORCHESTRATOR_RANGE(read, second), ORCHESTRATOR_RANGE(write, first))
ORCHESTRATOR_WRAP(memmove, ORCHESTRATOR_RANGE(read, second), ORCHESTRATOR_RANGE(write, first))
ORCHESTRATOR_WRAP(memset, , ORCHESTRATOR_RANGE(write, first))

#ifdef __cplusplus
}
#endif
#endif
