// An intrusive list. It never allocates, and a forked child can drop one without visiting it.
#pragma once

namespace rs::base {

// Derive from this once for each list, told apart by Tag, that an object can be on.
template <typename Tag = void>
struct ListNode {
    ListNode* previous = nullptr;
    ListNode* next = nullptr;
};

template <typename T, typename Tag = void>
class List {
    using Node = ListNode<Tag>;

public:
    // The current item may be removed during a range-for.
    class Iterator {
    public:
        explicit Iterator(Node* node) : node_(node), next_(node->next) {}
        T& operator*() const { return static_cast<T&>(*node_); }
        Iterator& operator++() { return *this = Iterator(next_); }
        bool operator==(const Iterator& other) const { return node_ == other.node_; }

    private:
        Node* node_;
        Node* next_;
    };

    constexpr List() { forget(); }
    List(const List&) = delete;
    List& operator=(const List&) = delete;

    Iterator begin() { return Iterator(head_.next); }
    Iterator end() { return Iterator(&head_); }
    [[nodiscard]] bool empty() const { return head_.next == &head_; }
    T* front() { return empty() ? nullptr : static_cast<T*>(head_.next); }

    void push_back(T& item) { link_after(*head_.previous, item); }
    // Keeps a sorted list sorted. Searches from the back.
    template <typename Less>
    void insert_sorted(T& item, Less less) {
        Node* place = head_.previous;
        while (place != &head_ && less(item, static_cast<T&>(*place))) place = place->previous;
        link_after(*place, item);
    }
    T* pop_front() {
        T* item = front();
        if (item != nullptr) remove(*item);
        return item;
    }
    constexpr void forget() { head_.previous = head_.next = &head_; }

    static bool linked(const T& item) { return static_cast<const Node&>(item).next != nullptr; }
    // Does nothing to an item that is on no list.
    static void remove(T& item) {
        Node& node = item;
        if (node.next == nullptr) return;
        node.previous->next = node.next;
        node.next->previous = node.previous;
        node.previous = node.next = nullptr;
    }

private:
    static void link_after(Node& place, Node& node) {
        node.previous = &place;
        node.next = place.next;
        place.next->previous = &node;
        place.next = &node;
    }

    Node head_;
};

}  // namespace rs::base
