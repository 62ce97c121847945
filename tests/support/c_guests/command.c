/* A command on wasi-libc, which answers as a CGI script, or by its arguments under `wasmllm run`. */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "app.h"

extern char **environ;

static span span_of(const char *text) { return (span){text, strlen(text)}; }

static void show_file(const char *path) {
    struct stat status;
    char tail[4] = "";
    FILE *file = fopen(path, "r");
    if (!file) { printf("%s", strerror(errno)); return; }
    fstat(fileno(file), &status);
    fseek(file, -3, SEEK_END);
    fread(tail, 1, 3, file);
    printf("%lld %ld %s", status.st_size, ftell(file), tail);
}

static void act(span path, span body, char **arguments) {
    if (is(path, TEXT("/environment"))) {
        for (char **each = environ; *each; each++) puts(*each);
    } else if (is(path, TEXT("/arguments"))) {
        while (*arguments) puts(*arguments++);
    } else if (is(path, TEXT("/file"))) {
        show_file(body.data);
    } else if (is(path, TEXT("/write"))) {
        printf("%s", fopen(body.data, "w") ? "written" : strerror(errno));
    } else if (is(path, TEXT("/list"))) {
        DIR *folder = opendir(body.data);
        for (struct dirent *entry; (entry = readdir(folder));) puts(entry->d_name);
    } else if (is(path, TEXT("/hoard"))) {
        while (fopen(body.data, "r")) {}
    } else if (is(path, TEXT("/sleep"))) {
        struct timespec before, after;
        clock_gettime(CLOCK_MONOTONIC, &before);
        usleep(1000 * atoi(body.data));
        clock_gettime(CLOCK_MONOTONIC, &after);
        printf("%lld", (after.tv_sec - before.tv_sec) * 1000 + (after.tv_nsec - before.tv_nsec) / 1000000);
    } else if (is(path, TEXT("/log"))) {
        fwrite(body.data, 1, body.size, stderr);
    } else if (is(path, TEXT("/exit"))) {
        exit(atoi(body.data));
    } else {
        span text = serve(path, body);
        fwrite(text.data, 1, text.size, stdout);
    }
}

int main(int count, char **arguments) {
    const char *length = getenv("CONTENT_LENGTH");
    if (!length) return act(span_of(arguments[1]), span_of(arguments[2]), arguments), 0;
    char *body = calloc(atoi(length) + 1, 1);
    size_t size = fread(body, 1, atoi(length), stdin);
    span path = span_of(getenv("PATH_INFO"));
    if (is(path, TEXT("/raw"))) return fwrite(body, 1, size, stdout), 0;
    printf("Content-Type: text/plain\r\n\r\n");
    act(path, (span){body, size}, arguments);
}
