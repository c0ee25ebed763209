// Runs under an emulator, and calls the library that it is given on the memory of `emulated.py`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kPage = 4096, kMostPages = 1 << 16 };
static char *pages[kMostPages], originals[kMostPages][kPage];
static int count;

static void receive(void* to, size_t size) {
  for (ssize_t got; size; size -= got, to = (char*)to + got)
    if ((got = read(0, to, size)) <= 0) _exit(0);
}

static void send(const void* from, size_t size) {
  for (ssize_t put; size; size -= put, from = (const char*)from + put)
    if ((put = write(1, from, size)) <= 0) _exit(1);
}

static void say(int64_t kind, int64_t value) { send((int64_t[]){kind, value}, 16); }

static void borrow(int signal, siginfo_t* fault, void* context) {
  (void)signal, (void)context;
  char* const page = (char*)((uintptr_t)fault->si_addr / kPage * kPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (count == kMostPages || mmap(page, kPage, PROT_READ | PROT_WRITE, flags, -1, 0) != page) _exit(1);
  say('?', (int64_t)page);
  receive(originals[count], kPage);
  memcpy(page, originals[count], kPage);
  pages[count++] = page;
}

int main(int argc, char** argv) {
  void* const library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = borrow, .sa_flags = SA_SIGINFO}, NULL);
  while (library) {
    struct { char name[32]; double real; int64_t words[8]; } call;
    receive(&call, sizeof call);
    // A double travels in a register of its own, wherever it stands among the integers.
    int (*function)(double, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t);
    *(void**)&function = dlsym(library, call.name);
    const int64_t* const w = call.words;
    const int result = function(call.real, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]);
    while (count) {
      char* const page = pages[--count];
      if (memcmp(page, originals[count], kPage))
        say('!', (int64_t)page), send(originals[count], kPage), send(page, kPage);
      munmap(page, kPage);
    }
    say('=', result);
  }
  return 1;
}
