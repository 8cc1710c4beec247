// A relay that holds each IP packet for a fixed time, for kernels without netem. It reads packets
// from a TUN device, and writes them back to it in the same order.
// usage: delay DEVICE MICROSECONDS
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { BILLION = 1000000000, LONGEST = 65536 + 256 };

typedef struct Packet {
    struct Packet *next;
    long due, length;
    char bytes[];
} Packet;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * BILLION + time.tv_nsec;
}

// With these offloads a packet holds up to 64 KiB, so the relay keeps up with a fast link.
static int attach(const char *name) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request) < 0 ||
        ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) < 0)
        err(1, "cannot attach to %s", name);
    return device;
}

int main(int count, char **arguments) {
    if (count != 3)
        errx(2, "usage: delay DEVICE MICROSECONDS");
    struct pollfd device = {.fd = attach(arguments[1]), .events = POLLIN};
    long delay = atol(arguments[2]) * 1000;
    Packet *oldest = NULL, *newest = NULL;
    prctl(PR_SET_TIMERSLACK, 1);
    for (char buffer[LONGEST];;) {
        long length = read(device.fd, buffer, sizeof buffer);
        if (length > 0) {
            Packet *packet = malloc(sizeof *packet + length);
            if (!packet)
                err(1, "cannot hold a packet");
            *packet = (Packet){NULL, now() + delay, length};
            memcpy(packet->bytes, buffer, length);
            *(oldest ? &newest->next : &oldest) = packet;
            newest = packet;
        }
        long left = oldest ? oldest->due - now() : BILLION;
        if (left <= 0) {
            Packet *packet = oldest;
            if (write(device.fd, packet->bytes, packet->length) < 0)
                warn("a packet is lost");
            oldest = packet->next;
            free(packet);
        } else if (length <= 0) {
            ppoll(&device, 1, &(struct timespec){left / BILLION, left % BILLION}, NULL);
        }
    }
}
